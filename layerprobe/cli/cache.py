"""The commands that look after the store."""

from typing import Annotated

import typer

from layerprobe.cli.options import StoreFolder, store_folder
lazy from layerprobe.hooks.store import Store

app = typer.Typer(no_args_is_help=True, help="List or clear stored activations.")


@app.command("list")
def list_cache(store: StoreFolder = None) -> None:
    """Show what is stored for each model."""
    shelves = Store(folder := store_folder(store)).shelves()
    print(f"{len(shelves)} stored model(s) in {folder}")
    for shelf in shelves:
        about, size = shelf.manifest() or {}, sum(path.stat().st_size for path in shelf.files())
        print(f"{size / 1e6:10,.1f} MB  {shelf.folder.name[:8]}  {about.get('model')} ({about.get('dtype')})")


@app.command("clear")
def clear_cache(
    store: StoreFolder = None, model: Annotated[str | None, typer.Option(help="Only this model's, by name.")] = None
) -> None:
    """Delete what layerprobe stored, and nothing else."""
    shelves = Store(folder := store_folder(store)).shelves()
    chosen = [shelf for shelf in shelves if model in (None, (shelf.manifest() or {}).get("model"))]
    for shelf in chosen:
        shelf.clear()
    print(f"Cleared {len(chosen)} stored model(s) from {folder}")
