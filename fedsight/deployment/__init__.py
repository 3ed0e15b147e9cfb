"""Real federations: the kits, the server behind its proxy, and a site's supervised SuperNode."""
