"""The federated methods that GA can wrap, each with its site's half and its server's half."""
