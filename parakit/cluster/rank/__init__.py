"""What runs inside each rank. Only this folder of the cluster imports torch."""
