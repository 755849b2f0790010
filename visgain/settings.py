"""Every setting and its default. A section of params.yaml has the name of the stage that reads it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)
from ruamel.yaml import YAML, YAMLError

from visgain.errors import VisgainError, without_secrets
from visgain.storage import PACKAGE

BASE = "base"  # stands for the untrained model wherever results are listed by arm
TUNED_SCORER = Path("data/tuned/scorer")  # in a workspace
OPENAI_URL = "https://api.openai.com/v1"

Reference = Literal["blur", "grey"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32", "bfloat16", "float8"]
CompileMode = bool | Literal["auto"]
RecordRule = Literal["support", "vig", "random", "visnec", "loss"]
TokenRule = Literal["sentences", "shuffled", "vig", "paper", "random", "all"]
TAU_TOKEN_RULES = "vig", "paper", "random"
PAPER_SHARE = 0.7
Method = Literal["full", "lora", "projector"]
DataRecipe = Literal["demo", "coco", "scenes"]
RecipeName = Literal[
    "demo",
    "coco",
    "coco-aligned",
    "coco-study",
    "scenes-dev",
    "scenes-study",
    "llava-1.5-7b",
    "llava-1.5-13b",
    "sharegpt4v-7b",
    "qwen2-vl-2b",
]
ArmName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]  # it becomes a file and stage name
Share = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Layers = tuple[int, int | None]  # the first and the one after the last, as in a Python slice
Rival = Literal["vcd", "pai", "var", "lacing"]
Decoding = Literal["greedy", Rival]
ExportFormat = Literal["llava", "hf", "swift", "llamafactory", "webdataset"]
CacheKind = Literal["scores", "blurs", "features", "answers", "transfers", "checkpoints", "judge", "runs", "scratch"]
BENCHMARKS = sorted(path.stem.replace("_", "-") for path in PACKAGE.glob("evaluation/benchmarks/[!_.]*.py"))


def known_benchmark(name: str) -> str:
    if name not in BENCHMARKS:
        raise VisgainError(f"no benchmark is named {name!r}: there are {', '.join(BENCHMARKS)}")
    return name


BenchmarkName = Annotated[str, AfterValidator(known_benchmark)]


def refuse_url(path: Path) -> Path:
    """Not with a ValueError, whose message would quote the URL and any token in it."""
    if re.match(r"[A-Za-z][\w+.-]+:/", str(path)):
        raise VisgainError(f"{without_secrets(str(path))} must be a local path: only a run may lie on a store")
    return path


LocalPath = Annotated[Path, AfterValidator(refuse_url)]
Records = LocalPath | Annotated[list[LocalPath], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class ModelSettings(Section):
    name: str = Field(default="HuggingFaceTB/SmolVLM-256M-Instruct", pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")
    """A hub id or a local folder."""
    revision: str | None = None
    device: Device = "auto"
    dtype: Precision = "auto"
    """`auto` is bfloat16 on a GPU that has it, and float32 otherwise. `float8` is bfloat16 with FP8 scoring."""
    trust_remote_code: bool = False
    """Let the model's repository run code of its own."""
    template: str | None = None
    """`vicuna_v1`, or the text of a Jinja chat template. By default, the model's own."""
    image_options: dict[str, Any] | None = None
    """Options for the image processor. By default SmolVLM gets one tile; `{}` leaves the processor as published."""
    max_length: PositiveInt | None = None
    """Tokens in a record, image tokens included. By default, the model's context."""

    @property
    def absolute_name(self) -> str:
        """For a process that starts in another folder."""
        return str(folder.resolve()) if (folder := Path(self.name).expanduser()).is_dir() else self.name


class ClusterSettings(Section):
    address: str | None = Field(default=None, pattern=r"^[\w.:/\[\]-]+$")
    """Of a Ray cluster for blur, scoring and generation: `local` starts one here, and `auto` finds one."""
    workers: PositiveInt | None = None
    """By default one for each GPU, or without GPUs one for each machine."""

    @model_validator(mode="after")
    def check_workers(self) -> Self:
        if self.workers and not self.address:
            raise ValueError("cluster.workers needs cluster.address, such as local")
        return self


class PrepareSettings(Section):
    source: LocalPath | None = None
    """`coco`: a COCO-format folder. `demo`: the conversations about scikit-image's photographs. `scenes`: none."""
    train_images: PositiveInt | None = None
    """By default, all that are not held out."""
    eval_images: PositiveInt | None = None
    """By default a quarter, and at most 500."""
    swapped: Fraction = 0.0
    """Share of records to plant again with a wrong image, to see whether selection finds them."""
    false_objects: Fraction = 0.0
    """`coco`: share of descriptions that name an absent object. `scenes`: how often the habit wins, on average."""
    seed: Seed = 0


class IngestSettings(Section):
    data: Records = Path("data/demo/records.json")
    """A file, a folder of files, a saved data set, or `owner/name@revision` on the hub. Or a list of them."""
    images: LocalPath | None = None
    """The folder that image paths start from. By default, each data file's own."""
    image_roots: list[LocalPath] = []
    """Further directories that image paths may lead into, beside `images` and each data file's own."""
    subset: str | None = None
    """Of a Hugging Face data set that has several."""
    split: str = "train"
    fetch_images: bool = False
    """Download the images that records name by URL."""
    max_rejected: Fraction = 0.05
    """The run stops when more than this share of its records is rejected."""

    @property
    def inputs(self) -> list[Path]:
        return self.data if isinstance(self.data, list) else [self.data]


class BlurSettings(Section):
    exact: bool = False
    """Blur at full size. It is far slower and needs more disk than blurring a small copy."""


class ScoreSettings(Section):
    reference: Reference = "blur"
    batch_tokens: PositiveInt | None = None
    """Tokens in one pass of the language model. By default 2,048 on a CPU and 16,384 on a GPU."""
    feature_budget_gb: float = Field(default=10, ge=0)
    """Disk that saved vision features may take. Training and generation reuse them."""
    compile: CompileMode = "auto"
    """Compile the model's layers. `auto` does so on a GPU, for a job that is long enough to gain by it."""
    processes: int | None = Field(default=None, ge=0, le=64)
    """That decode, resize and tokenize. By default up to 14 for a GPU. With 0, as on a CPU, threads do that."""


class Arm(Section):
    keep: Share | None = None
    """Share of the scored records to keep. By default 0.7, but `records: support` drops only those that fail a test."""
    budget: PositiveInt | None = None
    """Most active tokens. It takes the place of `keep`: the share is the largest that stays within it."""
    by_source: bool = False
    """Keep that share of each source, rounded up, with a tau of its own."""
    source_field: str | None = Field(default=None, min_length=1)
    """The record's field that names its source, such as `meta.dataset`. It implies `by_source`."""
    records: RecordRule = "support"
    """By default `vig` if `tokens` needs a tau."""
    tokens: TokenRule = "sentences"
    """By default `vig` with `token_tau` or the record rules `vig` and `random`, and `all` with `visnec` and `loss`."""
    token_tau: float | None = None
    """A threshold of the tokens' own, in place of the records' tau."""
    clusters: int = Field(default=20, ge=1, le=1000)
    """Of questions, for `records: visnec`."""
    question_encoder: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    """For `records: visnec`: a directory, a hub id, or `owner/name@revision`."""
    seed: Seed = 0
    """Seeds the random rules, the clusters and training."""
    lacing: bool = False
    """Train with LACING's dual attention and soft image."""

    @model_validator(mode="before")
    @classmethod
    def fill_dependent_defaults(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        defaults: dict[str, Any] = {}
        if values.get("records") in ("visnec", "loss"):
            defaults["tokens"] = "all"
        if values.get("records") in ("vig", "random") or values.get("token_tau") is not None:
            defaults["tokens"] = "vig"
        if values.get("tokens", defaults.get("tokens")) in TAU_TOKEN_RULES:
            defaults["records"] = "vig"
        filled = defaults | dict(values)
        needs_share = filled.get("records", "support") != "support" and filled.get("keep") is None
        return filled | ({"keep": PAPER_SHARE} if needs_share else {})

    @model_validator(mode="after")
    def check_rules(self) -> Self:
        if self.token_tau is not None and self.tokens not in TAU_TOKEN_RULES:
            raise ValueError(f"token_tau would have no effect with `tokens: {self.tokens}`")
        if self.records == "support" and self.tokens in TAU_TOKEN_RULES:
            raise ValueError(f"`tokens: {self.tokens}` needs a tau, which `records: support` lacks: set `records: vig`")
        return self

    @property
    def per_source(self) -> bool:
        return self.by_source or self.source_field is not None

    @property
    def masks_sentences(self) -> bool:
        return self.tokens in ("sentences", "shuffled")

    @property
    def uses_evidence(self) -> bool:
        return self.records in ("support", "loss") or self.masks_sentences

    @property
    def uses_sources(self) -> bool:
        return self.per_source or self.uses_evidence

    @property
    def uses_tau(self) -> bool:
        return self.records in ("vig", "random") or self.tokens in TAU_TOKEN_RULES


class Schedule(Section):
    epochs: PositiveInt = 1
    learning_rate: float | None = Field(default=None, gt=0)
    """By default 2e-5, or 2e-4 with LoRA, or 1e-3 for the projector alone."""
    batch_size: PositiveInt = 128
    """Records in one optimiser step."""
    micro_batch_size: PositiveInt | None = None
    """Most records in one forward pass. It changes memory, not the gradient. By default 4, on a CPU or with FSDP."""
    micro_batch_tokens: PositiveInt | None = None
    """Most tokens in one forward pass, in place of `micro_batch_size`. With neither, 4,096 on a GPU without FSDP."""
    compile: CompileMode = "auto"
    """As `score.compile`."""
    warmup: float = Field(default=0.03, ge=0, lt=1)
    gradient_checkpointing: bool = False
    processes: int = Field(default=1, ge=1, le=64)
    """On this machine, each with a GPU of its own. They share out every step's records."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """With `fsdp` the processes also share out the weights, gradients and optimiser state."""
    checkpoint_minutes: float | None = Field(default=10, ge=0)
    """The most work that a stop may cost, unless saving would take over 5% of the time. None saves no checkpoint."""

    @model_validator(mode="after")
    def check_micro_batch_tokens(self) -> Self:
        if self.micro_batch_tokens and self.parallel == "fsdp":
            raise ValueError("fsdp needs the same number of passes on every rank: use micro_batch_size, not tokens")
        return self


class TrainSettings(Schedule):
    model: str | None = None
    """The model to train, if it is not the one that scores."""
    revision: str | None = None
    """The revision of `train.model`."""
    template: str | None = None
    """As `model.template`, for `train.model`."""
    image_options: dict[str, Any] | None = None
    """As `model.image_options`, for `train.model`."""
    method: Method = "full"
    lora_rank: PositiveInt = 16


class AlignSettings(Schedule):
    """Each model is a folder, a hub id, or `owner/name@revision`."""

    vision: str = Field(min_length=1)
    """A CLIP or SigLIP model."""
    language: str = Field(min_length=1)
    projector: str | None = Field(default=None, min_length=1)
    """A checkpoint in LLaVA's own layout, to take the projector from."""
    template: str | None = None
    """As `model.template`. By default the language model's, or `vicuna_v1` if it has none."""
    data: Records | None = None
    """Captions to train the projector on: records with one image and one answer."""
    images: LocalPath | None = None
    image_roots: list[LocalPath] = []
    dual_attention: bool = False
    """LACING's."""
    batch_size: PositiveInt = 256
    seed: Seed = 0

    @model_validator(mode="after")
    def check_projector(self) -> Self:
        if not self.data and not self.projector:
            raise ValueError("a projector must come from somewhere: give `data` to train one, or `projector`")
        if self.dual_attention and not self.data:
            raise ValueError("dual_attention needs `data`, since the projector must be trained with it")
        return self

    @property
    def captions(self) -> IngestSettings | None:
        return IngestSettings(data=self.data, images=self.images, image_roots=self.image_roots) if self.data else None

    @property
    def parts(self) -> dict[str, ModelSettings]:
        names = {part: name for part in ("vision", "language", "projector") if (name := getattr(self, part))}
        return {part: model_named(name) for part, name in names.items()}


class TuneSettings(Section):
    seed: Seed = 0


def model_named(name: str) -> ModelSettings:
    repository, _, revision = (name, "", "") if Path(name).expanduser().exists() else name.partition("@")
    return ModelSettings(name=repository or name, revision=revision or None)


class QuestionSettings(Section):
    data: LocalPath
    """The benchmark's official file or folder. POPE and CHAIR also take a COCO-format folder."""
    images: LocalPath | None = None
    """The folder of its images, if they are not in the data's own folder or one below it."""
    sample: PositiveInt | None = None
    """Images to ask about. By default all, or 500 of those in COCO-format annotations."""
    seed: Seed = 0
    max_new_tokens: PositiveInt | None = None
    """By default, what the benchmark's protocol has."""


class VcdSettings(Section):
    alpha: float = Field(default=1, ge=0)
    """The weight of the contrast with a noisy image."""
    beta: Fraction = 0.1
    """Tokens less likely than this share of the likeliest are out."""
    noise_step: int = Field(default=500, ge=0, lt=1000)
    temperature: float = Field(default=1, ge=0)
    """0 takes the likeliest token."""
    seed: Seed = 0


class PaiSettings(Section):
    alpha: float = Field(default=0.5, ge=0)
    """Attention scores for the image are raised by this share of their size."""
    gamma: float = Field(default=1.1, ge=1)
    """The weight of the contrast with no image. 1 is none."""
    beta: Fraction = 0.1
    layers: Layers = (2, None)


class VarSettings(Section):
    moved: Fraction = 0.6
    """Share of the sinks' attention that goes to the rest of the image."""
    image_share: Fraction = 0.2
    """A head is changed only if it gives the image this much attention,"""
    useful_share: Fraction = 0.5
    """and this much of that goes to tokens that are no sinks."""
    dimensions: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """Those that mark a sink. By default they are found in the model."""
    threshold: float | None = Field(default=None, gt=0)
    """By default 20, or less if that is halfway between a sink and an ordinary token."""
    layers: Layers = (2, -1)


class LacingSettings(Section):
    guidance: float = Field(default=1.5, ge=1)
    """The weight of the contrast with the soft image. 1 is none."""


class GenerateSettings(Section):
    decoding: Decoding = "greedy"
    batch_size: PositiveInt = 32
    """Answers that are written at once."""
    compile: CompileMode = "auto"
    """As `score.compile`."""
    vcd: VcdSettings = VcdSettings()
    pai: PaiSettings = PaiSettings()
    var: VarSettings = VarSettings()
    lacing: LacingSettings = LacingSettings()


class DecodeSettings(Section):
    """An arm's model, asked again with another decoding."""

    arm: ArmName
    decoding: Decoding


class JudgeSettings(Section):
    model: str | None = None
    """OpenAI's endpoint needs one. Another is by default asked for the benchmark's official judge."""
    url: str | None = None
    """An OpenAI-compatible endpoint. By default OPENAI_BASE_URL, or OpenAI's own if `model` is set."""
    key_variable: str | None = None
    """The environment variable that holds the key. By default OPENAI_API_KEY, for OpenAI and OPENAI_BASE_URL alone."""
    runs: PositiveInt = 1
    """Times to judge each answer. The metrics are means over the runs."""
    concurrency: int = Field(default=8, ge=1, le=256)
    retries: NonNegativeInt = 5
    timeout: float = Field(default=120, gt=0)
    """Seconds for one call."""

    @model_validator(mode="after")
    def keep_secrets_out(self) -> Self:
        # Not as a ValueError, whose message would quote the value.
        if self.url is not None and not re.fullmatch(r"https?://[^@?#\s]+", self.url):
            raise VisgainError("grade.judge.url must be an http or https address with no password or query in it")
        if self.key_variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable):
            raise VisgainError(
                "grade.judge.key_variable names an environment variable, in capitals: not the key itself"
            )
        return self

    def resolve_url(self) -> str | None:
        """A key in the environment is no consent to spend it: the user must name an endpoint or a model."""
        return self.url or os.environ.get("OPENAI_BASE_URL") or (OPENAI_URL if self.model else None)


class GradeSettings(Section):
    protocols: dict[BenchmarkName, str] = {}
    """For the benchmarks that are not to have their default one."""
    assets: LocalPath | None = None
    """A folder of synonym lists and rubrics. Those that it lacks are downloaded."""
    judge: JudgeSettings = JudgeSettings()
    resamples: int = Field(default=2000, ge=1, le=100_000)
    """Bootstrap draws of images behind each 95% interval."""
    seed: Seed = 0


class ReportSettings(Section):
    examples: NonNegativeInt = 8
    """How many of the best records to show, and how many of the worst."""
    gallery: NonNegativeInt = 500
    """Further records for the gallery, spread evenly over the ranking."""
    note: str = ""
    """Shown with the results."""


class AttentionSettings(Section):
    benchmark: BenchmarkName = "chair"
    """The first question about each of its images is asked."""
    sample: PositiveInt = 100
    max_new_tokens: PositiveInt = 128


class DistributionSettings(Section):
    benchmarks: list[BenchmarkName] = []
    """Their questions are scored with the reference answers."""
    sample: PositiveInt = 1000
    """Questions of each benchmark."""
    data: dict[ArmName, IngestSettings] = {}
    """Further records to score, by a label."""


class FaithSettings(Section):
    arms: list[ArmName] = []
    """Arms and `decode` entries to show. By default, all."""


class SwapSettings(Section):
    question: str = Field(min_length=1)
    answer: str = Field(min_length=1)
    images: dict[str, Path] = Field(min_length=2, max_length=12)
    """By a label, such as right, partly wrong and wrong."""


class PlantedSettings(Section):
    similarity: str = Field(default="google/siglip-base-patch16-224", min_length=1)
    """The SigLIP or CLIP model to compare with: a folder, a hub id, or `owner/name@revision`."""
    sample: PositiveInt = 500
    """Records."""


class AnalyseSettings(Section):
    """Each entry is a stage, and makes a plot of its name."""

    attention: dict[ArmName, AttentionSettings] = {}
    distribution: dict[ArmName, DistributionSettings] = {}
    faith: dict[ArmName, FaithSettings] = {}
    swap: dict[ArmName, SwapSettings] = {}
    planted: dict[ArmName, PlantedSettings] = {}

    @property
    def names(self) -> list[tuple[str, str]]:
        return [(kind, name) for kind, entries in self for name in entries]


class StudySettings(Section):
    seeds: Annotated[list[Seed], Field(min_length=1, max_length=64)] = [0]
    """Each seeds alignment, the random rules and training."""
    conditions: Annotated[dict[ArmName, dict[str, Any]], Field(min_length=1, max_length=64)] = {"main": {}}
    """Each changes settings by their dotted names, and is run with every seed."""
    pairs: list[tuple[str, str]] = []
    """Further differences to report, each of two CONDITION/ARM."""


OWN_TO_A_MODEL = ("revision", "template", "image_options")
# All that a run stores of the scorer's settings, and all that is taken from a run, which may be someone else's.
PORTABLE_SETTINGS = {
    "model": ("name", *OWN_TO_A_MODEL, "max_length"),
    "score": ("reference", "batch_tokens", "feature_budget_gb"),
    "blur": ("exact",),
}
STANDARD_RULES: dict[str, dict[str, Any]] = {
    "full": {"keep": 1, "records": "vig", "tokens": "all"},
    "random": {"records": "random", "tokens": "all"},
    "samples": {"records": "vig", "tokens": "all"},
    "paper": {"records": "vig", "tokens": "paper"},
    "vig": {},
}
STANDARD_ARMS = {name: Arm(**rules) for name, rules in STANDARD_RULES.items()}


class Settings(Section):
    prepare: dict[DataRecipe, PrepareSettings] = {}
    align: dict[ArmName, AlignSettings] = {}
    """Each makes the model data/aligned/NAME."""
    model: ModelSettings = ModelSettings()
    tune: dict[Literal["scorer"], TuneSettings] = {}
    """With the entry `scorer`, the pipeline scores with `model` after tuning it on all records, as `train` says."""
    cluster: ClusterSettings = ClusterSettings()
    ingest: IngestSettings = IngestSettings()
    blur: BlurSettings = BlurSettings()
    score: ScoreSettings = ScoreSettings()
    arms: dict[ArmName, Arm] = STANDARD_ARMS
    run_arms: list[ArmName] = Field(default=["full", "vig"], min_length=1)
    """The arms that the pipeline trains and evaluates."""
    train: TrainSettings = TrainSettings()
    download: dict[BenchmarkName, str] = {}
    """Hub data sets to put in data/downloads: `hub` for the usual one, or `owner/name@revision`."""
    questions: dict[BenchmarkName, QuestionSettings] = {}
    """The benchmarks that the pipeline runs."""
    generate: GenerateSettings = GenerateSettings()
    decode: dict[ArmName, DecodeSettings] = {}
    grade: GradeSettings = GradeSettings()
    analyse: AnalyseSettings = AnalyseSettings()
    report: ReportSettings = ReportSettings()
    study: StudySettings = StudySettings()

    @model_validator(mode="after")
    def check_recipes(self) -> Self:
        for name, own in self.prepare.items():
            if (name == "scenes") != (own.source is None):
                raise ValueError(f"prepare.{name} {'takes no' if own.source else 'needs a'} source")
            if name == "demo" and own.false_objects:
                raise ValueError("the demo plants no false objects: use the recipe coco or scenes")
        return self

    @model_validator(mode="after")
    def check_arms(self) -> Self:
        if BASE in self.arms:
            raise ValueError(f"no arm may be named '{BASE}': that is the untrained model")
        if unknown := [name for name in self.run_arms if name not in self.arms]:
            raise ValueError(f"run_arms names {unknown}, but arms has only {list(self.arms)}")
        if len(set(self.run_arms)) < len(self.run_arms):
            raise ValueError("run_arms names an arm twice")
        for name in OWN_TO_A_MODEL:
            if getattr(self.train, name) is not None and not self.train.model:
                raise ValueError(f"train.{name} needs train.model; the scorer's is model.{name}")
        return self

    @model_validator(mode="after")
    def check_references(self) -> Self:
        for name, entry in self.decode.items():
            if name in (BASE, *self.arms):
                raise ValueError(f"decode.{name} has the name of an arm: give it another")
            if entry.arm not in self.run_arms:
                raise ValueError(f"decode.{name} needs the arm {entry.arm}, which run_arms lacks")
            if entry.decoding == "lacing" and not self.arms[entry.arm].lacing:
                raise ValueError(f"decode.{name} needs a soft image: set arms.{entry.arm}.lacing")
        analyse = self.analyse
        needed = {each.benchmark for each in analyse.attention.values()} | {"blind-faith" for _ in analyse.faith}
        needed.update(name for each in analyse.distribution.values() for name in each.benchmarks)
        if absent := sorted(needed - set(self.questions)):
            raise ValueError(f"analyse needs the benchmark {absent[0]}, which questions lacks")
        if absent := sorted({arm for each in analyse.faith.values() for arm in each.arms} - set(self.answerers)):
            raise ValueError(f"analyse.faith names {absent[0]}, which is in neither run_arms nor decode")
        return self

    @property
    def answerers(self) -> list[str]:
        """All whose answers the pipeline grades."""
        return [BASE, *self.run_arms, *self.decode]

    def model_of(self, arm: str, folder: Path) -> ModelSettings:
        """`folder` has the arm's trained model."""
        trained = {"name": str(folder), "revision": None}
        return self.base_model if arm == BASE else self.base_model.model_copy(update=trained)

    @property
    def scorer_model(self) -> ModelSettings:
        """The model whose gains the pipeline stores."""
        return self.model.model_copy(update={"name": str(TUNED_SCORER), "revision": None}) if self.tune else self.model

    @property
    def base_model(self) -> ModelSettings:
        """The model that training starts from."""
        if self.train.model is None:
            return self.model
        own = {name: getattr(self.train, name) for name in OWN_TO_A_MODEL}
        return self.model.model_copy(update={"name": self.train.model, **own})


def parse_settings(values: object, origin: str = "settings") -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise VisgainError(f"bad {origin}: " + "; ".join(map(describe_fault, error.errors()))) from None


def select_portable_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        section: {name: value for name, value in values.get(section, {}).items() if name in names}
        for section, names in PORTABLE_SETTINGS.items()
    }


def describe_fault(fault: Any) -> str:
    where = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"{where}: no such setting"
    message = fault["msg"].removeprefix("Value error, ")
    return f"{where}: {message}, got {fault['input']!r}" if where else message


def apply_changes(values: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """Set dotted names, such as `train.epochs`, in nested settings."""
    for name, value in changes.items():
        *sections, last = name.split(".")
        section = values
        for part in sections:
            # A copy, since a YAML alias or the caller may share it.
            section[part] = section[part].copy() if isinstance(section.get(part), dict) else {}
            section = section[part]
        section[last] = value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """`NAME=VALUE` texts, with each value read as it would be in params.yaml."""
    changes = {}
    for assignment in assignments or []:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise VisgainError(f"--set takes NAME=VALUE, such as train.epochs=2, not {assignment!r}")
        changes[name.strip()] = read_yaml(value, f"the value of {name}")
    return changes


def read_yaml(source: Path | str, name: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(source)  # YAML 1.2, as DVC reads it
    except YAMLError as error:
        raise VisgainError(f"{name} is not valid YAML: {error}") from None


def load_settings(path: Path, changes: Mapping[str, Any] | None = None) -> Settings:
    settings = parse_settings(values := read_yaml(path, str(path)), f"settings in {path}")
    if not changes:
        return settings
    apply_changes(values, changes)
    return parse_settings(values)
