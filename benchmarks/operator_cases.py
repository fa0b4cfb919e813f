"""A large case of every standard operator, apart from convolutions, products and quantisation.

A function among a case's inputs makes a feed, from a random generator. Anything else is a constant.
"""

import io
from dataclasses import dataclass

import numpy as np
import onnx

ELSEWHERE = """CausalConvWithState Conv ConvInteger ConvTranspose DeformConv DequantizeLinear DequantizePacked
    DynamicQuantizeLinear Gemm GroupedMatMul MatMul MatMulInteger Pack QLinearConv QLinearMatMul
    QuantizeLinear TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor Unpack"""
"""Operators that are left to layers.py, networks.py and trees.py, or to their tests."""


@dataclass(frozen=True)
class Case:
    name: str
    """The operator, then anything that tells its cases apart."""
    inputs: tuple
    outputs: int
    attributes: dict
    then: str
    """An operator of one input that takes the result, where that cannot be an output."""


CASES = []


def case(names, *inputs, outputs=1, then="", **attributes):
    """`names` is one or more operators, then perhaps a colon and a remark."""
    operators, colon, remark = names.partition(":")
    CASES.extend(Case(op + colon + remark, inputs, outputs, attributes, then) for op in operators.split())


def floats(*shape, dtype=np.float32):
    return lambda random: random.standard_normal(shape, np.float32).astype(dtype)


def between(low, high, *shape):
    return lambda random: random.uniform(low, high, shape).astype(np.float32)


def integers(high, *shape, dtype=np.int64):
    return lambda random: random.integers(0, high, shape).astype(dtype)


def words(*shape, each=1):
    def make(random):
        drawn = random.integers(0, len(VOCABULARY), (np.prod(shape), each))
        return np.array([" ".join(VOCABULARY[i] for i in row) for row in drawn], object).reshape(shape)

    return make


def permutations(rows, length):
    return lambda random: random.permuted(np.tile(np.arange(length), (rows, 1)), axis=1)


def boxes(*shape, side):
    def make(random):
        corners = random.uniform(0, 0.8 * side, (*shape, 2))
        return np.float32(np.concatenate([corners, corners + random.uniform(1, side / 5, (*shape, 2))], -1))

    return make


def regions(random):
    return np.pad(boxes(200, side=128)(random), [(0, 0), (1, 0)])


def pieces(random):
    return [floats(16, 2048)(random) for _ in range(64)]


def photograph(random):
    from PIL import Image

    Image.fromarray(integers(256, 1000, 1000, 3, dtype=np.uint8)(random)).save(file := io.BytesIO(), "JPEG")
    return np.frombuffer(file.getvalue(), np.uint8)


def weights(*shape):
    return floats(*shape)(np.random.default_rng(0)) / 16


def body(text):
    return onnx.parser.parse_graph(text)


VOCABULARY = [f"Word{i}" for i in range(1000)]
SHAPE = (1024, 2048)
X, UNIT, ROW, COLUMN = floats(*SHAPE), between(0.1, 0.9, *SHAPE), weights(2048), weights(1024, 1)
INTS, MASK = integers(1000, *SHAPE, dtype=np.int32), integers(2, *SHAPE, dtype=bool)
IMAGE, CHANNEL, TALL = floats(2, 64, 128, 128), np.abs(weights(64)), floats(500_000, 4)
TABLE, LABELS, TEXT = floats(50_000, 32), integers(1000, 1_000_000), words(100_000)
HEADS, ZERO, ONE = floats(1, 8, 512, 64), np.float32(0), np.float32(1)

# Element by element
case("Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid HardSwish IsInf IsNaN", X)
case("LeakyRelu Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Swish", X)
case("Tan Tanh ThresholdedRelu Dropout Identity Binarizer", X)
case("Acos Asin Atanh Log Log1p Sqrt Bernoulli", UNIT)
case("Acosh", between(1, 9, *SHAPE))
case("Add Div Equal Greater GreaterOrEqual Less LessOrEqual Mul Sub GeGLU SwiGLU", X, X)
case("Max Mean Min Sum", X, X, X)
case("Pow", UNIT, X)
case("Pow: cube", X, np.float32(3))
case("Mod: floats", X, UNIT, fmod=1)
case("Div Mod Pow: integers", INTS, np.int32(3))
case("And Or Xor", MASK, MASK)
case("Not", MASK)
case("BitwiseAnd BitwiseOr BitwiseXor", INTS, INTS)
case("BitwiseNot", INTS)
case("BitShift", integers(1000, *SHAPE, dtype=np.uint32), np.uint32(3), direction="LEFT")
case("BitCast", X, to=onnx.TensorProto.INT32)
for target in ("FLOAT16", "DOUBLE", "INT64", "INT8", "BOOL"):
    case(f"Cast: to {target.lower()}", X, to=getattr(onnx.TensorProto, target))
case("Cast: to string", floats(100_000), to=onnx.TensorProto.STRING)
case("Cast: from string", lambda random: floats(100_000)(random).astype(str).astype(object), to=1)
case("CastLike: from float16", floats(*SHAPE, dtype=np.float16), ONE)
case("Clip", X, ZERO, ONE)
case("PRelu", X, ROW)
case("Where", MASK, X, X)

# Along an axis
for axis, where, x in ((1, "rows", X), (0, "columns", X), (1, "short rows", TALL)):
    case(f"ArgMax ArgMin Hardmax LogSoftmax Softmax LpNormalization: {where}", x, axis=axis)
    case(f"ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin: {where}", x, [axis])
    case(f"ReduceProd ReduceSum ReduceSumSquare: {where}", x, [axis])
    case(f"CumSum CumProd LogCumSumExp: {where}", x, axis)
    case(f"TopK: {where}", x, [2 if x is TALL else 10], axis=axis, outputs=2)
case("TopK: all", floats(100, 5000), [5000], outputs=2)
case("ReduceLogSum", UNIT, [1])
case("Einsum", X, X, equation="ij,ij->i")
case("LayerNormalization", X, ROW, ROW)
case("RMSNormalization", X, ROW)
case("BatchNormalization", IMAGE, *[CHANNEL] * 4)
case("InstanceNormalization", IMAGE, CHANNEL, CHANNEL)
case("GroupNormalization", IMAGE, CHANNEL, CHANNEL, num_groups=8)
case("MeanVarianceNormalization GlobalAveragePool GlobalLpPool GlobalMaxPool", IMAGE)
case("LRN", IMAGE, size=5)
case("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", X, integers(2048, 1024))

# Moving elements
case("Flatten Shape Size Squeeze Transpose Trilu EyeLike", X)
case("Reshape", X, [2048, 1024])
case("Unsqueeze", X, [0])
case("Concat", X, X, axis=1)
case("Concat: short rows", TALL, TALL, axis=1)
case("Split", X, axis=1, num_outputs=4, outputs=4)
case("Split: short rows", TALL, axis=1, num_outputs=4, outputs=4)
case("Slice", X, [1, 1], [1000, 2000])
case("Slice: backwards", X, [-1], [-9999], [1], [-1])
case("Expand", floats(1024, 1), SHAPE)
case("Tile", floats(256, 500), [4, 4])
for mode in ("constant", "reflect", "edge", "wrap"):
    case(f"Pad: {mode}", IMAGE, [0, 0, 3, 3] * 2, mode=mode)
case("CenterCropPad", X, [900, 2200])
case("DepthToSpace SpaceToDepth", IMAGE, blocksize=2)
case("ReverseSequence", floats(128, 64, 256), lambda random: random.integers(1, 129, 64))
case("Gather: rows", X, integers(1024, 1024))
case("Gather: columns", X, integers(2048, 2048), axis=1)
case("GatherElements", X, integers(2048, *SHAPE), axis=1)
case("GatherND", X, integers(1024, 500_000, 2))
case("Scatter ScatterElements", X, permutations(*SHAPE), X, axis=1)
case("ScatterElements: add", X, integers(1024, *SHAPE), X, reduction="add")
case("ScatterND", X, integers(1024, 1024, 1), X, reduction="add")
case("TensorScatter", floats(4, 8, 1024, 64), floats(4, 8, 16, 64), integers(1000, 4))
case("OneHot", integers(500, 4000), 500, np.float32([0, 1]))
case("Compress", X, integers(2, 1024, dtype=bool), axis=0)
case("Compress: flat", X, integers(2, 1024 * 2048, dtype=bool))
case("NonZero", MASK)
case("Unique", integers(1000, 500_000), outputs=4)
case("Unique: rows", integers(4, 20_000, 5), axis=0, outputs=4)

# Making elements
case("Constant", value=onnx.numpy_helper.from_array(weights(*SHAPE)))
case("ConstantOfShape", lambda _: np.array(SHAPE))
case("Range", 0, lambda _: np.array(2_000_000), 1)
case("RandomNormal RandomUniform", shape=SHAPE)
case("RandomNormalLike RandomUniformLike", X)
case("Multinomial", X, sample_size=100)
case("BlackmanWindow HammingWindow HannWindow", lambda _: np.array(1_000_000))
case("MelWeightMatrix", 256, lambda _: np.array(8192), 16000, ZERO, np.float32(8000))

# Images and signals
case("AveragePool LpPool MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
case("MaxPool: indices", IMAGE, kernel_shape=[2, 2], strides=[2, 2], outputs=2)
case(
    "MaxUnpool",
    floats(2, 64, 64, 64),
    lambda _: 4 * np.arange(2**19).reshape(2, 64, 64, 64),
    kernel_shape=[2, 2],
    strides=[2, 2],
)
for mode in ("nearest", "linear", "cubic"):
    case(f"Resize: {mode}", floats(1, 32, 128, 128), None, np.float32([1, 1, 2, 2]), mode=mode)
    case(f"GridSample: {mode}", floats(1, 32, 128, 128), between(-1, 1, 1, 128, 128, 2), mode=mode)
case("Resize: antialias", IMAGE, None, np.float32([1, 1, 0.3, 0.3]), mode="linear", antialias=1)
case("Upsample", floats(1, 32, 128, 128), np.float32([1, 1, 2, 2]))
case("AffineGrid", floats(4, 2, 3), [4, 3, 512, 512])
for stride, taps in ((1, 3), (2, 3), (2, 2), (3, 5), (8, 8)):
    fed = floats(1, 32 * taps**2, ((192 - taps) // stride + 1) ** 2)
    case(f"Col2Im: {taps}x{taps} at stride {stride}", fed, [192] * 2, [taps] * 2, strides=[stride] * 2)
case("Col2Im: small images", floats(1, 512 * 9, 30 * 30), [32, 32], [3, 3])
case("Col2Im: volumes", floats(1, 4 * 27, 30**3), [32] * 3, [3] * 3)
case("MaxRoiPool", IMAGE, regions, pooled_shape=[7, 7])
for ratio in (0, 2):
    fed = (IMAGE, boxes(200, side=128), integers(2, 200))
    case(f"RoiAlign: ratio {ratio}", *fed, output_height=7, output_width=7, sampling_ratio=ratio)
for limit in (100, 2**62):
    fed = (boxes(1, 8400, side=640), between(0, 1, 1, 80, 8400))
    case(f"NonMaxSuppression: at most {limit:.0e}", *fed, [limit], np.float32([0.5]), np.float32([0.98]))
case("ImageDecoder", photograph)
case("DFT", floats(256, 2048, 2))
case("STFT", floats(1, 160_000, 1), 160, weights(512))
case("Det", between(-0.5, 0.5, 2000, 16, 16))

# Sequences of steps
for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    case(name, floats(200, 8, 128), *[weights(1, 128 * gates, 128)] * 2, hidden_size=128)
case("Attention", HEADS, HEADS, HEADS, is_causal=1)
case("RotaryEmbedding", floats(4, 8, 1024, 64), *[weights(1024, 32)] * 2, integers(1024, 4, 1024))
case(
    "LinearAttention",
    *[floats(1, 256, 256)] * 3,
    q_num_heads=4,
    kv_num_heads=4,
    update_rule="linear",
    outputs=2,
)
BRANCH = body("branch () => (float[?, ?] z) {z = Neg(x1)}")
case("If", integers(2, dtype=bool), X, then_branch=BRANCH, else_branch=BRANCH)
STEP = "step (int64 i, bool c, float[2048] s) => (bool c, float[2048] t, float[2048] z)"
case("Loop", 1000, True, floats(2048), body=body(STEP + "{t = Neg(s) z = Abs(s)}"), outputs=2)
STEP = "step (float[2048] s, float[2048] r) => (float[2048] t, float[2048] z) {t = Add(s, r) z = Abs(t)}"
case("Scan", ROW, X, body=body(STEP), num_scan_inputs=1, outputs=2)

# Sequences and optionals
case("SequenceConstruct", X, X)
case("SequenceEmpty")
case("SequenceAt SequenceErase", pieces, 5)
case("SequenceInsert", pieces, X)
case("SequenceLength", pieces)
case("SequenceMap", pieces, body=body("each (float[?, ?] a) => (float[?, ?] b) {b = Neg(a)}"))
case("ConcatFromSequence", pieces, axis=0)
case("SplitToSequence", X, 16)
case("Optional", X, then="OptionalGetElement")
case("OptionalGetElement OptionalHasElement", X)

# Strings
case("StringConcat Equal: strings", TEXT, TEXT)
case("StringSplit", words(20_000, each=8), outputs=2)
case("StringNormalizer", TEXT, case_change_action="LOWER", stopwords=VOCABULARY[:100], locale="C")
case("RegexFullMatch", TEXT, pattern=r"W\w+[1-5]")
GRAMS = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
GRAMS |= {"ngram_counts": [0, 500], "ngram_indexes": range(750)}
case("TfIdfVectorizer: integers", integers(1000, 1000, 200), pool_int64s=range(1000), **GRAMS)
case("TfIdfVectorizer: strings", words(1000, 200), pool_strings=VOCABULARY, **GRAMS)

# ai.onnx.ml
case("ArrayFeatureExtractor", TABLE, list(range(0, 32, 3)))
case("FeatureVectorizer", TABLE, TABLE, inputdimensions=[32, 32])
case("Imputer", TABLE, imputed_value_floats=weights(32), replaced_value_float=np.nan)
case("Normalizer", TABLE, norm="L2")
case("Scaler", TABLE, offset=weights(32), scale=weights(32))
case("OneHotEncoder: integers", integers(50, 40_000), cats_int64s=range(50))
case("OneHotEncoder: strings", words(2000), cats_strings=VOCABULARY)
case("LabelEncoder: integers", LABELS, keys_int64s=range(900), values_int64s=range(900, 0, -1))
SPARSE = np.random.default_rng(0).choice(10**9, 1000, replace=False)
case(
    "LabelEncoder: sparse integers",
    lambda random: SPARSE[LABELS(random)],
    keys_int64s=SPARSE,
    values_floats=weights(1000),
)
case(
    "LabelEncoder: floats",
    integers(1000, 1_000_000, dtype=np.float32),
    keys_floats=np.arange(900.0),
    values_int64s=range(900),
)
case("LabelEncoder: from strings", TEXT, keys_strings=VOCABULARY, values_int64s=range(1000))
case("LabelEncoder: to strings", integers(1000, 100_000), keys_int64s=range(1000), values_strings=VOCABULARY)
case("CategoryMapper", TEXT, cats_strings=VOCABULARY, cats_int64s=range(1000))
case("CastMap", lambda _: dict.fromkeys(range(100_000), 0.5))
case("DictVectorizer", lambda _: dict.fromkeys(range(0, 100_000, 2), 0.5), int64_vocabulary=range(100_000))
case("ZipMap", floats(20_000, 10), classlabels_int64s=range(10))
LINEAR = {"coefficients": weights(320), "intercepts": weights(10)}
case("LinearRegressor", TABLE, targets=10, **LINEAR)
case("LinearClassifier", TABLE, classlabels_ints=range(10), post_transform="SOFTMAX", outputs=2, **LINEAR)
RBF = {"kernel_type": "RBF", "kernel_params": [0.03, 0.0, 3.0], "support_vectors": weights(300 * 32)}
case("SVMRegressor", floats(5000, 32), n_supports=300, coefficients=weights(300), rho=[0.1], **RBF)
RBF |= {"classlabels_ints": range(3), "vectors_per_class": [100] * 3, "coefficients": weights(600)}
case("SVMClassifier", floats(5000, 32), rho=weights(3), outputs=2, **RBF)
case(
    "SVMClassifier: probabilities",
    floats(5000, 32),
    rho=weights(3),
    prob_a=[-1.0] * 3,
    prob_b=[0.1] * 3,
    outputs=2,
    **RBF,
)
