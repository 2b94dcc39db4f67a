"""A short fine-tune of GPT-2 on Shakespeare, full and LoRA."""

import tempfile

from tests.benchmarks.measuring import arguments, row, table, tfm_json


def main():
    parser = arguments(__doc__)
    parser.add_argument("--time", default="1m")
    asked = parser.parse_args()
    data = asked.data / "shakespeare"
    table("Kind", "Took", "Steps", "Bits per byte before", "After", "Share of the validation text")
    for kind, flags in (("Full", ()), ("LoRA, rank 8", ("--lora", 8))):
        with tempfile.TemporaryDirectory() as run:
            given = (data / "train.txt", "--valid", data / "valid.txt", "--time", asked.time)
            took, end = tfm_json(
                "train", *given, "--from", "openai-community/gpt2", "-o", run, *flags
            )
        figures = (f"{end[key]:.3f}" for key in ("starting_bits_per_byte", "bits_per_byte"))
        row(kind, f"{took:.0f} s", end["step"], *figures, f"{end['validated_share']:.0%}")


if __name__ == "__main__":
    main()
