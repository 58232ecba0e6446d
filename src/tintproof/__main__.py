from tintproof.cli import main

main()
