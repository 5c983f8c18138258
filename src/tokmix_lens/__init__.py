"""Find a concept as a few readable tokens, and steer a language model with it.

Names are imported on first use, so importing the package loads no model library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokmix_lens import evals as evals
    from tokmix_lens.activations.rows import Activations as Activations
    from tokmix_lens.capturing.capture import capture as capture
    from tokmix_lens.capturing.capture import stream as stream
    from tokmix_lens.capturing.record import record as record
    from tokmix_lens.conca.config import ConCAConfig as ConCAConfig
    from tokmix_lens.conca.controls import controls as controls
    from tokmix_lens.conca.module import ConCA as ConCA
    from tokmix_lens.conca.trainer import train_conca as train_conca
    from tokmix_lens.core.table_files import save_table as save_table
    from tokmix_lens.core.unembedding import Unembedding as Unembedding
    from tokmix_lens.data.examples import sentiment_examples as sentiment_examples
    from tokmix_lens.data.labelled import read_labelled as read_labelled
    from tokmix_lens.data.sae_probes import sae_probes_tasks as sae_probes_tasks
    from tokmix_lens.data.word_pairs import read_pairs as read_pairs
    from tokmix_lens.dictionaries.dictionary import Dictionary as Dictionary
    from tokmix_lens.evals.nearest_features import nearest_features as nearest_features
    from tokmix_lens.hooks.hook import Hook as Hook
    from tokmix_lens.loading import load as load
    from tokmix_lens.mixture.decomposition import decompose as decompose
    from tokmix_lens.mixture.decomposition import from_words as from_words
    from tokmix_lens.mixture.probe import TokenMixtureProbe as TokenMixtureProbe
    from tokmix_lens.models.attach import active_hooks as active_hooks
    from tokmix_lens.models.attach import attach as attach
    from tokmix_lens.models.attach import clear_hooks as clear_hooks
    from tokmix_lens.models.attach import hooked as hooked
    from tokmix_lens.models.generation import generate as generate
    from tokmix_lens.models.generation import logits as logits
    from tokmix_lens.models.lm_head import unembedding as unembedding
    from tokmix_lens.models.pretrained import load_model as load_model
    from tokmix_lens.models.tokens import tokenize as tokenize
    from tokmix_lens.papers.brain.alignment import brain_alignment as brain_alignment
    from tokmix_lens.papers.brain.fmri_files import Brain as Brain
    from tokmix_lens.papers.brain.fmri_files import read_brain as read_brain
    from tokmix_lens.papers.conca_paper import reproduce_conca as reproduce_conca
    from tokmix_lens.papers.synthetic_graph import synthetic_graph as synthetic_graph
    from tokmix_lens.papers.token_mixture_paper import reproduce_token_mixture as reproduce_token_mixture
    from tokmix_lens.papers.token_mixture_tasks import paper_task as paper_task
    from tokmix_lens.patching.activation_patching import activation_patching as activation_patching
    from tokmix_lens.report import plots as plots
    from tokmix_lens.report.pages import save_report as save_report
    from tokmix_lens.saes.exporting import to_sae_lens as to_sae_lens
    from tokmix_lens.saes.importing import from_sae_lens as from_sae_lens
    from tokmix_lens.saes.train_sae import train_sae as train_sae
    from tokmix_lens.steering.control_vectors import to_gguf as to_gguf
    from tokmix_lens.steering.direction import Direction as Direction
    from tokmix_lens.steering.strength import calibrate as calibrate
    from tokmix_lens.steering.strength import kl as kl
    from tokmix_lens.steering.strength import sweep_strengths as sweep_strengths
    from tokmix_lens.studies.code_cards import save_browser as save_browser
    from tokmix_lens.studies.code_cards import show_concept as show_concept
    from tokmix_lens.studies.compare import compare as compare
    from tokmix_lens.studies.evaluate_steering import evaluate_steering as evaluate_steering
    from tokmix_lens.studies.feature_alignment import feature_alignment as feature_alignment
    from tokmix_lens.studies.find_mixture import find_mixture as find_mixture
    from tokmix_lens.studies.sweep import sweep as sweep
    from tokmix_lens.studies.text_views import show_scores as show_scores
    from tokmix_lens.studies.text_views import show_steering as show_steering
    from tokmix_lens.studies.token_checks import knock_out as knock_out
    from tokmix_lens.studies.token_checks import stability as stability
    from tokmix_lens.studies.token_checks import token_overlap as token_overlap

_HOMES = {
    "Activations": "activations.rows",
    "Brain": "papers.brain.fmri_files",
    "ConCA": "conca.module",
    "ConCAConfig": "conca.config",
    "Dictionary": "dictionaries.dictionary",
    "Direction": "steering.direction",
    "Hook": "hooks.hook",
    "TokenMixtureProbe": "mixture.probe",
    "Unembedding": "core.unembedding",
    "activation_patching": "patching.activation_patching",
    "active_hooks": "models.attach",
    "attach": "models.attach",
    "brain_alignment": "papers.brain.alignment",
    "calibrate": "steering.strength",
    "capture": "capturing.capture",
    "clear_hooks": "models.attach",
    "compare": "studies.compare",
    "controls": "conca.controls",
    "decompose": "mixture.decomposition",
    "evaluate_steering": "studies.evaluate_steering",
    "feature_alignment": "studies.feature_alignment",
    "find_mixture": "studies.find_mixture",
    "from_sae_lens": "saes.importing",
    "from_words": "mixture.decomposition",
    "generate": "models.generation",
    "hooked": "models.attach",
    "kl": "steering.strength",
    "knock_out": "studies.token_checks",
    "load": "loading",
    "load_model": "models.pretrained",
    "logits": "models.generation",
    "nearest_features": "evals.nearest_features",
    "paper_task": "papers.token_mixture_tasks",
    "read_brain": "papers.brain.fmri_files",
    "read_labelled": "data.labelled",
    "read_pairs": "data.word_pairs",
    "record": "capturing.record",
    "reproduce_conca": "papers.conca_paper",
    "reproduce_token_mixture": "papers.token_mixture_paper",
    "sae_probes_tasks": "data.sae_probes",
    "save_browser": "studies.code_cards",
    "save_report": "report.pages",
    "save_table": "core.table_files",
    "sentiment_examples": "data.examples",
    "show_concept": "studies.code_cards",
    "show_scores": "studies.text_views",
    "show_steering": "studies.text_views",
    "stability": "studies.token_checks",
    "stream": "capturing.capture",
    "sweep": "studies.sweep",
    "sweep_strengths": "steering.strength",
    "synthetic_graph": "papers.synthetic_graph",
    "to_gguf": "steering.control_vectors",
    "to_sae_lens": "saes.exporting",
    "token_overlap": "studies.token_checks",
    "tokenize": "models.tokens",
    "train_conca": "conca.trainer",
    "train_sae": "saes.train_sae",
    "unembedding": "models.lm_head",
}
_MODULES = {"evals": "evals", "plots": "report.plots"}
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("tokmix-lens")
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
