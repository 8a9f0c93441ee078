from mapmill.cli.main import main

main()
