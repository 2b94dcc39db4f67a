"""The parts of `tfm explain-attention`."""
