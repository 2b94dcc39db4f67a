"""How much tfm will read. Each limit is far above real use; docs/input.md lists them."""

MB = 1_000_000

# Characters in one line of a file that is read line by line: prompts, sentences, table rows and
# JSON records. A record may hold a whole book. Plain text as a corpus has no limit on its lines.
MAX_LINE = 16 * MB
MAX_COLUMNS = 20_000  # Excel stops at 16,384
# Characters on one side of a pair.
MAX_SENTENCE = 10_000
# Characters in a file that is held in memory whole: settings, or one file of pairs.
MAX_SMALL_FILE = 16 * MB
MAX_PAIRS_FILE = 1000 * MB

MAX_WORKBOOK = 500 * MB  # unpacked; a sheet is held in memory
MAX_JSON_BYTES = 64 * MB
MAX_JSON_DEPTH = 100

# Text shrinks about 3 times, and logs about 30. The ratio is judged only past the allowance.
MAX_EXPANSION = 200
EXPANSION_ALLOWANCE = 64 * MB

# The largest vocabularies in public models have about 260,000 tokens, in files of 35 MB.
MAX_VOCAB_SIZE = 1_000_000
MAX_TOKENIZER_BYTES = 128 * MB
MAX_WORD = 100  # characters of a word that is built merge by merge
