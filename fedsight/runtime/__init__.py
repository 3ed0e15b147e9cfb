"""Starting Flower and Ray so that they stay on this machine and end with the command."""
