"""Speed is shown here, as ratios between contenders that take turns in one run."""
