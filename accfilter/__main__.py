from accfilter.cli import main

main()
