"""How a packed matrix lies in memory, so that a product reads it as one stream.

A tile holds the weights of 16 outputs, one for each lane of a vector. It is cut into groups of 32
inputs. Missing outputs and inputs are padded with zeros. One group is:

    BF16            [16 pairs of inputs][16 outputs][2]
    FLOAT16         [32 inputs][16 outputs]
    INT8            16 scales in bf16, then [16 pairs of inputs][16 outputs][2] signed bytes
    INT4            16 scales in bf16, then [4][16 outputs][2] words; word [i][o][j] holds, from its
                    lowest nibble up, output o's levels for inputs 8i + j, + 2, + 4 and + 6

weight = scale × level, with a scale for every 32 weights, as in llama.cpp's Q8_0 and Q4_0.
FLOAT32 is torch's own layout, (outputs, inputs), and is read where it lies.
"""

FLOAT32, BF16, FLOAT16, INT8, INT4 = range(5)
TILE = 16
GROUP = 32
LINE = 64  # bytes of a cache line; a vector that straddles two is slower to load


def group_bytes(format: int) -> int:
    scales = 2 * TILE
    return {INT8: scales + TILE * GROUP, INT4: scales + TILE * GROUP // 2}.get(
        format, 2 * TILE * GROUP
    )


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step
