"""How ranks come to be: forked on this machine, or offered by torchrun on others."""
