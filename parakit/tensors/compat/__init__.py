"""Every private torch name and every difference between torch versions."""
