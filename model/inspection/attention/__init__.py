"""What `tfm explain-attention` shows, as numbers. `explanation.py` is the way in."""
