"""`tokmix-lens demo`, `probe`, `steer` and `export`."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from tokmix_lens.cli import options as shared

_DEMO_PROMPTS = ("I thought the film was", "The food at the new restaurant is", "My week so far has been")
_Chat = Annotated[bool, typer.Option("--chat", help="Put texts in the model's chat template.")]
_Source = Annotated[str, typer.Argument(help="A saved direction or dictionary, a .gguf file, or a Hub id.")]
_Code = Annotated[list[int] | None, typer.Option(help="Of a dictionary, the code to use; repeatable.")]
_Kl = Annotated[float | None, typer.Option(help="In place of --alpha, a KL budget in nats.")]


def demo(model: shared.Model = "gpt2", as_json: shared.Json = False) -> None:
    """Fit a ten-token sentiment direction, and steer with it."""
    import tokmix_lens as tml
    from tokmix_lens.cli.printing import load, show_probe, show_steering
    from tokmix_lens.cli.out_files import results_of

    with shared.output(as_json) as result:
        data, loaded = tml.sentiment_examples(), load(model)
        print(f"Sentiment in {model}, from {len(data)} model-labelled sentences")
        fitted = tml.find_mixture(loaded, data["text"], data["label"], k=10, groups=data["group"])
        show_probe(fitted)
        view = show_steering(loaded, fitted.direction("positive"), _DEMO_PROMPTS)
        result |= results_of(fitted, model) | {"steering": {"positive": view.table}}


def probe(
    file: Annotated[
        Path, typer.Argument(help="Labelled texts: CSV, TSV, JSONL, JSON, Parquet, Excel, or a folder.")
    ],
    model: shared.Model = "gpt2",
    out: Annotated[
        Path | None, typer.Option(help="Where to save.", show_default="FILE's name + -directions")
    ] = None,
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="The most tokens to use.")] = 10,
    site: Annotated[
        list[str] | None, typer.Option(help="A site to try; repeatable.", show_default="every block")
    ] = None,
    text: Annotated[str | None, typer.Option(help="The text column.")] = None,
    label: Annotated[str | None, typer.Option(help="The label column.")] = None,
    group: Annotated[str | None, typer.Option(help="A column whose equal values stay in one split.")] = None,
    pairs: Annotated[
        str | None, typer.Option(metavar="A,B", help="Two columns of contrasting texts.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Every column's name, if there is no header.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="Which sheet of a workbook.")] = None,
    encoding: shared.Encoding = "utf-8-sig",
    pool: Annotated[str, typer.Option(help="Read the 'last' token or the 'mean' of all.")] = "last",
    chat: _Chat = False,
    max_length: Annotated[
        int | None,
        typer.Option(
            min=1, help="The most tokens read at once. With --pool last, a longer text keeps its end."
        ),
    ] = None,
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt to continue; repeatable.")] = None,
    dtype: shared.Dtype = "float32",
    device: shared.Device = None,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the split and the sampling.")] = 0,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Fit a direction for each class in your file, steer with them, and save them with a report."""
    from tokmix_lens.data.labelled import read_labelled

    lists: dict[str, Any] = {"pairs": pairs and pairs.split(","), "columns": columns and columns.split(",")}
    data = read_labelled(file, text=text, label=label, group=group, sheet=sheet, encoding=encoding, **lists)

    from tokmix_lens.cli.out_files import run_probe

    options = {"k": k, "sites": [shared.site_of(name) for name in site or ()] or None, "pool": pool}
    options |= {"max_length": max_length, "chat": chat, "seed": seed}
    folder = out or Path(f"{file.resolve().stem}-directions")
    with shared.output(as_json) as result, shared.holding(folder):
        shared.check_empty(folder, overwrite)
        result |= run_probe(data, (model, dtype, device), folder, prompt, True, options)


def steer(
    source: _Source,
    prompt: Annotated[list[str], typer.Option(help="A prompt to continue; repeatable.")],
    model: shared.OwnModel = None,
    alpha: Annotated[
        list[float] | None, typer.Option(help="A strength; repeatable.", show_default="-4, 0 and 4")
    ] = None,
    kl: _Kl = None,
    code: _Code = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 20,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.7,
    chat: _Chat = False,
    dtype: shared.Dtype = "float32",
    device: shared.Device = None,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the sampling.")] = 0,
    as_json: shared.Json = False,
) -> None:
    """Continue prompts at several strengths.

    For a .gguf file, --alpha multiplies its vectors, as in llama.cpp.
    """
    import tokmix_lens as tml
    from tokmix_lens.cli.model_choice import model_for
    from tokmix_lens.cli.printing import load, show_steering

    with shared.output(as_json) as result:
        found, directions = _directions(source, code, alpha, kl)
        name, is_gguf = model_for(model, {source: found}), source.lower().endswith(".gguf")
        loaded, units = load(name, dtype, device), "vector" if is_gguf and kl is None else "norm"
        alphas = alpha or ((-1, 0, 1) if is_gguf else (-4, 0, 4))
        if kl is not None:
            alphas = [sign and tml.calibrate(loaded, directions, kl, sign=sign) for sign in (-1, 0, 1)]
        options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "chat": chat, "seed": seed}
        view = show_steering(loaded, directions, prompt, alphas, units=units, **options)
        result |= {"model": name, "sites": [each.site for each in directions], "steering": view.table}


def export(
    source: _Source,
    out: Annotated[
        Path,
        typer.Option(help="A .gguf file for llama.cpp or, for a whole dictionary, a folder for SAE-Lens."),
    ],
    alpha: Annotated[
        float | None,
        typer.Option(
            help="The strength to build in.", show_default="4, or for a .gguf source 1 times its own"
        ),
    ] = None,
    kl: _Kl = None,
    code: _Code = None,
    model: shared.OwnModel = None,
    overwrite: shared.Overwrite = False,
    as_json: shared.Json = False,
) -> None:
    """Write a direction as a GGUF control vector, or a dictionary as a SAE-Lens folder."""
    if out.exists() and not overwrite and (out.is_file() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists. Choose another --out, or pass --overwrite.")

    import tokmix_lens as tml
    from tokmix_lens.cli.model_choice import model_for
    from tokmix_lens.cli.printing import load

    with shared.output(as_json) as result:
        if out.suffix.lower() != ".gguf":
            if not isinstance(dictionary := tml.load(source), tml.Dictionary) or code or alpha or kl:
                raise ValueError(
                    "A direction or a code is exported as a control vector, so --out must end in .gguf, but "
                    f"is {out}."
                )
            _export_folder(tml.to_sae_lens(dictionary), out, overwrite)  # type: ignore[arg-type]
            print(f"Saved {out}. Import tokmix_lens.saes, then open it with sae_lens.SAE.load_from_disk.")
        else:
            found, directions = _directions(source, code, alpha, kl)
            loaded = load(model_for(model, {source: found})) if model or kl is not None else None
            strength = (
                tml.calibrate(loaded, directions, kl) if kl is not None else 4.0 if alpha is None else alpha
            )
            units = "vector" if source.lower().endswith(".gguf") and kl is None else "norm"
            strength = 1.0 if units == "vector" and alpha is None else strength
            tml.to_gguf(directions, out, strength, units=units, model=loaded, overwrite=overwrite)
            print(
                f"Saved {out}, with alpha={strength:.3g} built in. Use it as: llama-server -m MODEL.gguf "
                f"--control-vector {out}"
            )
            result |= {"alpha": strength, "sites": [each.site for each in directions]}
        result["path"] = out


def _export_folder(sae: Any, out: Path, overwrite: bool) -> None:
    """SAE-Lens writes in place, so its files are made elsewhere and then swapped in whole."""
    from tokmix_lens.core import saving

    with shared.holding(out):
        shared.check_empty(out, overwrite)
        if (out / saving.MANIFEST).exists():
            raise FileExistsError(f"{out} holds a saved object of ours. Choose another --out.")
        with tempfile.TemporaryDirectory(prefix=".tokmix-", dir=out) as drafts:
            sae.save_model(drafts)
            for draft in list(Path(drafts).iterdir()):
                draft.replace(out / draft.name)


def _directions(source: str, codes: list[int] | None, alpha: Any, kl: float | None) -> tuple[Any, list[Any]]:
    """The saved object, or the first of several, and the directions to use."""
    import tokmix_lens as tml

    if alpha is not None and kl is not None:
        raise ValueError("--alpha and --kl are two ways to set the strength. Pass one of them.")
    found = tml.load(source)
    if isinstance(found, tml.Activations) or isinstance(found, tml.Dictionary) != bool(codes):
        raise ValueError(
            f"Wanted a direction, or a dictionary with --code, but {source} holds a {type(found).__name__}."
        )
    listed = found if isinstance(found, list) else [found]
    return listed[0], [found.direction(codes)] if codes else listed
