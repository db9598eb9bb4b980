"""`python -m disagg_server` is `disagg-server`."""

from disagg_server.cli.main import main

if __name__ == "__main__":
    main(prog_name="disagg-server")
