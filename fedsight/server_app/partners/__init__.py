"""The server's side of a deployment: finding and checking the sites, and giving them the model."""
