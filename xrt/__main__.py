from xrt.cli.start import main

main()
