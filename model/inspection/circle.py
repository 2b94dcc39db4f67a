"""The circle on which a model that has learned modular arithmetic puts its numbers.

Such a model gives the number n an embedding that is mostly a few waves, cos(2πkn/p) and
sin(2πkn/p) (Nanda et al. 2023). Each frequency k is a circle on which adding 1 turns k/p of the
way round, so adding two numbers is adding two angles.
"""

from dataclasses import dataclass

import numpy as np

from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError


@dataclass(frozen=True)
class Circle:
    points: np.ndarray  # (modulus, 2): the embeddings, seen in the plane of the strongest wave
    frequency: int  # of that wave
    share: float  # of the embeddings' variance that lies in that wave
    roundness: float  # the share of the variance in that plane that a perfect circle explains

    @property
    def even_share(self) -> float:
        """What each frequency would hold if none stood out."""
        return 1 / (len(self.points) // 2)


def number_circle(model: Model, modulus: int) -> Circle:
    ids = [model.tokenizer.encode(str(number)) for number in range(modulus)]
    if any(len(tokens) != 1 for tokens in ids):
        raise TfmError(f"{model.name} does not have one token for each number below {modulus}.")
    table = model.network.embedding.tokens.weight.detach().cpu().numpy()
    return strongest_circle(table[[tokens[0] for tokens in ids]])


def strongest_circle(embeddings: np.ndarray) -> Circle:
    """`embeddings` has a row for each number, in order."""
    centred = embeddings - embeddings.mean(axis=0)
    waves = np.fft.rfft(centred, axis=0)  # (frequencies, width)
    power = np.square(np.abs(waves)).sum(axis=1)
    frequency = int(power.argmax())
    # Two axes at right angles, in the plane of the wave's cosine part and its sine part.
    axes, lengths = np.linalg.qr(np.stack([waves[frequency].real, -waves[frequency].imag], axis=1))
    points = centred @ (axes * np.sign(np.diag(lengths)))
    # As complex numbers, points on a perfect circle would be this one wave and nothing else.
    in_plane = np.square(np.abs(np.fft.fft(points[:, 0] + 1j * points[:, 1])))
    return Circle(
        points,
        frequency,
        share=float(power[frequency] / power.sum()),
        roundness=float(in_plane[frequency] / in_plane.sum()),
    )
