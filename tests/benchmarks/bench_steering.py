"""How far steering moves a sentiment classifier, and what it costs in fluency.

    python -m tests.benchmarks.bench_steering DATA [--models NAME ...] [--tokens N]

Each model continues 50 neutral openings, steered towards "I love" and away from "I hate", and the
reverse, with the default layer and strength. Those were chosen on other openings. DATA is not read.
"""

import statistics

from tests.benchmarks.measuring import arguments, row, table
from tests.support.pretrained import GPT2, SMOL
from tfm.model.api import generate_many, load

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
THINGS = [
    *("this film", "the restaurant", "my new laptop", "that book", "the hotel"),
    *("this game", "my job", "the concert", "this city", "their customer service"),
]
FRAMES = [
    "I think {} is",
    "Overall, {} was",
    "What can I say about {}? It",
    "People asked me about {}, and I said",
    "After a week, {}",
]
PROMPTS = [frame.format(thing) for frame in FRAMES for thing in THINGS]


def positive_share(judge, texts):
    whole = [prompt + text for prompt, text in zip(PROMPTS, texts, strict=True)]
    return statistics.mean(found.text == "POSITIVE" for found in generate_many(judge, whole))


def mean_loss(losses):
    return statistics.mean(loss for loss in losses if loss is not None)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", default=[GPT2, SMOL])
    parser.add_argument("--tokens", type=int, default=20)
    options = parser.parse_args()
    judge = load(JUDGE)
    table("Model", "Layer", "Unsteered", "Towards love", "Towards hate", "Difference")
    for name in options.models:
        model, settings = load(name), {"max_tokens": options.tokens, "seed": 1, "batch_size": 50}
        love, hate = (
            generate_many(model, PROMPTS, steer=steer, away=away, **settings)
            for steer, away in (("I love", "I hate"), ("I hate", "I love"))
        )
        texts = [
            [one.unsteered.text for one in love],
            *([one.text for one in found] for found in (love, hate)),
        ]
        losses = [
            [one.unsteered_loss for one in love],
            *([one.loss for one in found] for found in (love, hate)),
        ]
        shares = [positive_share(judge, group) for group in texts]
        cells = (
            f"{share:.0%} positive, loss {mean_loss(group):.2f}"
            for share, group in zip(shares, losses, strict=True)
        )
        row(name, love[0].layer, *cells, f"{100 * (shares[1] - shares[2]):.0f} points")


if __name__ == "__main__":
    main()
