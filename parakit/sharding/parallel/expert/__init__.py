"""Expert parallelism: each rank keeps some experts, and tokens travel to them."""
