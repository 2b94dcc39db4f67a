"""The views of `tfm explain-prediction`. Each is a few panels, and each panel is a slide."""
