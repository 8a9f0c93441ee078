"""The commands for a server account: `mr login`, `mr logout` and `mr whoami`."""

import os
from typing import TYPE_CHECKING

import click

from mapmill.cli.output import json_option, say, show, show_json
from mapmill.spec.addresses import TOKEN_VARIABLE, checked_token, read_token
from mapmill.spec.errors import StorageError, UsageError
from mapmill.spec.failure import printable
from mapmill.spec.units import format_size, plural

if TYPE_CHECKING:
    from mapmill.client.server import Client
    from mapmill.identity.oauth import Login


def _secret(prompt: str) -> str:
    return str(click.prompt(prompt, hide_input=True, err=True))


def _log_in(client: "Client", password: bool, client_id: str | None) -> "Login":
    from mapmill.identity import oauth

    if (provider := client.about().oidc) is None:
        if password or client_id:
            raise UsageError(f"{client.url} has one user, with a token: leave out the options")
        return oauth.Login(read_token() or checked_token(_secret("Token"), "a token") or "")
    if client_id:
        secret = os.environ.get("MAPMILL_CLIENT_SECRET") or _secret("Client secret")
        return oauth.by_client_secret(provider, client_id, secret)
    if password:
        username = click.prompt(f"Username at {printable(provider.issuer)}", err=True)
        return oauth.by_password(provider, username, _secret("Password"))
    return oauth.by_device(
        provider, lambda url, code: say(f"Open {url}\nand confirm the code {code}")
    )


def _show_account(client: "Client", as_json: bool) -> None:
    from dataclasses import asdict

    me = client.account()
    if as_json:
        show_json({"server": client.url, **asdict(me)})
        return
    show(f"{me.name}{' (admin)' * me.admin} on {client.url}")
    show(
        f"{format_size(me.stored_bytes)} of {format_size(me.max_stored_bytes)} stored; "
        f"{plural(me.unfinished_jobs, 'unfinished job')}, of which {me.max_running_jobs} may run"
    )


@click.command(short_help="Log in to a server.")
@click.argument("url", required=False)
@click.option("--password", is_flag=True, help="Ask for a username and password, not a browser.")
@click.option("--client-id", metavar="NAME", help="As a script, with MAPMILL_CLIENT_SECRET.")
@json_option
def login(url: str | None, password: bool, client_id: str | None, as_json: bool) -> None:
    """Log in to the server at URL, and use it from now on."""
    from mapmill.client.credentials import remember
    from mapmill.client.server import Client

    client = Client(url)
    granted = _log_in(client, password, client_id)
    _show_account(Client(client.url, granted.access_token), as_json)
    remember(client.url, granted)
    if read_token() not in (None, granted.access_token):
        say(f"{TOKEN_VARIABLE} is set, and is used instead of this login until you unset it.")


@click.command(short_help="Forget the login to a server.")
@click.argument("url", required=False)
@json_option
def logout(url: str | None, as_json: bool) -> None:
    """Forget the login to the server at URL, and have its provider revoke it."""
    from mapmill.client.credentials import forget, server_url
    from mapmill.identity import oauth

    forgotten = forget(url := server_url(url))
    try:
        if forgotten:
            oauth.revoke(forgotten)
    except (StorageError, UsageError) as error:
        say(f"The login is forgotten here, but its provider has not revoked it: {error}")
    if as_json:
        show_json({"server": url, "logged_out": forgotten is not None})
    else:
        say(f"Logged out of {url}." if forgotten else f"You were not logged in to {url}.")


@click.command(short_help="Show who you are on the server.")
@json_option
def whoami(as_json: bool) -> None:
    """Show who you are on the server, and how much of your limits you use."""
    from mapmill.client.server import Client

    _show_account(Client(), as_json)
