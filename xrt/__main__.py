from xrt.cli.main import main

main()
