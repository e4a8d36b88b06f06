"""What the commands share: flags, config files and exit statuses."""
