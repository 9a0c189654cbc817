from dalsegno.cli import main

main()
