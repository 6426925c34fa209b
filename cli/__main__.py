from speechfleet.cli.main import main

main()
