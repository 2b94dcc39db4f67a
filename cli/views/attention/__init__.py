"""The drawings of the views of `tfm explain-attention`."""
