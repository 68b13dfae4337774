"""Jobs with loops of many kinds, which time themselves. `test_own_timers.py` runs them."""
