from longrein.cli import main

main()
