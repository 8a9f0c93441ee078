"""`mr upload`, `mr files` and `mr delete`."""

import tempfile
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from mapmill.cli.output import json_option, moment, say, show_json, show_table, watching
from mapmill.spec.units import format_size, plural

if TYPE_CHECKING:
    from mapmill.spec.api import File


def _list(found: Iterable["File"], as_json: bool) -> None:
    if as_json:
        show_json(list(found))
        return
    rows = (
        (
            f.id,
            f.kind,
            format_size(f.size),
            moment(f.created_s) if f.ready else "incomplete",
            f.name,
        )
        for f in found
    )
    show_table(("ID", "KIND", "SIZE", "UPLOADED", "NAME"), rows)


@click.command(short_help="Upload files to the server.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path())
@click.option("--code", is_flag=True, help="They are jobs, not data.")
@json_option
def upload(paths: tuple[str, ...], code: bool, as_json: bool) -> None:
    """Upload each PATH (a file, folder, glob, s3:// or -). A job can then read it as file:ID.

    What is there already is not sent again, so this also goes on with a broken upload.
    """
    from mapmill.client.server import Client
    from mapmill.client.uploading import PendingUpload, Uploader
    from mapmill.runner.inputs import InputListing
    from mapmill.storage.anywhere import RoutingStore

    store = RoutingStore()
    with tempfile.TemporaryDirectory(prefix="mapmill-") as scratch, watching() as watch:
        listed, uploader = (
            InputListing(paths, store).files(scratch),
            Uploader(Client(), store, watch),
        )
        done = uploader.upload(
            [PendingUpload(f.name, f.blob, "code" if code else "raw") for f in listed]
        )
    _list(done, as_json)
    total = format_size(sum(file.size for file in done))
    say(f"Sent {format_size(uploader.sent_bytes)} of {total} in {plural(len(done), 'file')}.")


@click.command(short_help="List your files on the server.")
@json_option
def files(as_json: bool) -> None:
    """List your files on the server, newest first."""
    from mapmill.client.server import Client

    _list(Client().files(), as_json)


@click.command(short_help="Delete jobs and files from the server.")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@json_option
def delete(ids: tuple[str, ...], as_json: bool) -> None:
    """Delete each file, or each ended job with its results and logs."""
    from mapmill.client.server import Client, ServerRefused
    from mapmill.spec.errors import UsageError

    client = Client()
    for id in (given.removeprefix("job:").removeprefix("file:") for given in ids):
        for remove in (client.delete_job, client.delete_file):
            try:
                remove(id)
                break
            except ServerRefused as error:
                if error.status != 404:
                    raise UsageError(f"{id} cannot be deleted: {error}") from None
        else:
            raise UsageError(f"there is no such job or file: {id}")
        if not as_json:
            say(f"Deleted {id}.")
    if as_json:
        show_json({"deleted": ids})
