"""The ServerApp and the ClientApp together at partner sites, in one process without Flower."""
