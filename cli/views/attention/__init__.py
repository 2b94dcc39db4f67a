"""The views of `tfm explain-attention`. `report` chooses among them."""
