"""Using a finished run: predicting, exporting, copying it for a site, and taking in a new site."""
