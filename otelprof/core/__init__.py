"""Options, errors, logging and identity: what every other layer needs."""
