"""A new classifier head that starts from the class means, in place of random numbers.

A pretrained model already puts texts of one class near each other. A random head ignores that, and
its first gradients damage what the model knows (Kumar et al. 2022). So the head starts as linear
discriminant analysis: it picks the class whose mean vector is nearest.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tfm.model.data.labels_batches import LabelledExamples, labels_of
from tfm.model.embeddings import Classifier
from tfm.model.kernels.switch import with_kernels
from tfm.model.transformer import Transformer

_SHRINKAGE = 0.3  # more trusts the measured covariance less, which suits few texts
_SMOOTHING = 0.1  # keeps the head unsure, so that training still has gradients to follow


@torch.no_grad()
def start_from_class_means(network: Transformer, data: LabelledExamples, tokens: int) -> None:
    """Set the head's weights from about `tokens` tokens of `data`."""
    head, vectors, labels = network.classifier, [], []
    reader = with_kernels(network)  # shares the weights, and has no dropout
    for numbers in _sample(data, tokens):
        batch = data.padded(numbers)
        hidden = reader.hidden(batch.ids, batch.attention_mask, segments=batch.segments)
        vectors.append(head.pool(hidden, batch.attention_mask))
        labels.append(labels_of(batch))
    features, truth = _through_hidden_layer(head, torch.cat(vectors)), torch.cat(labels)
    weight, bias = discriminant(features.double(), truth, head.labels.out_features)
    if head.labels.bias is None:  # a decoder's head has none, so the mean vector has to carry it
        weight += bias[:, None] * _direction_of_one(features.double())
    else:
        head.labels.bias.copy_(bias)
    head.labels.weight.copy_(weight)

    logits = head.labels(features)
    scales = torch.logspace(-4, 0, 41).tolist()
    best = min(scales, key=lambda x: F.cross_entropy(x * logits, truth, label_smoothing=_SMOOTHING))
    for parameter in head.labels.parameters():
        parameter.mul_(best)


def discriminant(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The weight and bias of a layer whose largest output is that of the nearest class mean.

    Distance counts for less in the directions in which the texts of one class differ anyway.
    """
    centre, spread = features.mean(dim=0), features.std(dim=0, correction=0) + 1e-6
    standard = (features - centre) / spread
    members = F.one_hot(labels, classes).to(features.dtype)  # (texts, classes)
    means = members.T @ standard / members.sum(dim=0).clamp(min=1)[:, None]
    within = standard - means[labels]
    covariance = within.T @ within / len(labels) + _SHRINKAGE * torch.eye(len(centre))
    weight = torch.linalg.solve(covariance, means.T).T
    bias = -(weight * means).sum(dim=1) / 2
    return weight / spread, bias - weight / spread @ centre


def _through_hidden_layer(head: Classifier, vectors: Tensor) -> Tensor:
    """Make the head's hidden layer, if it has one, pass the vectors on. Returns what it gives."""
    if not head.config.prediction_layer:
        return vectors
    scale = 0.5 / (vectors.var(dim=0, correction=0).mean().sqrt() + 1e-3)  # tanh is straight here
    head.transform.weight.copy_(scale * torch.eye(vectors.size(1)))
    head.transform.bias.copy_(-scale * vectors.mean(dim=0))
    given: list[Tensor] = []
    with head.labels.register_forward_pre_hook(lambda _, inputs: given.extend(inputs)):
        head(vectors)
    return given[0]


def _direction_of_one(features: Tensor) -> Tensor:
    """A vector whose dot product with each row of `features` is about 1."""
    spread = features.var(dim=0, correction=0) + 1e-12
    gram = features.T @ features / len(features) + _SHRINKAGE * spread.diag()
    return torch.linalg.solve(gram, features.mean(dim=0))


def _sample(data: LabelledExamples, tokens: int) -> list[np.ndarray]:
    """Batches with equally many texts of each class, as far as the classes have them."""
    labels = data.labels
    shuffled = np.random.default_rng(0).permutation(len(labels))
    classes = np.unique(labels)
    each = max(1, round(tokens / data.lengths.mean() / len(classes)))
    chosen = np.concatenate([shuffled[labels[shuffled] == label][:each] for label in classes])
    return data.batches_of_like_length(chosen, 1024)
