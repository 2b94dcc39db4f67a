"""What `tfm explain-attention` shows, as numbers. `explain.py` is the way in."""
