from ferrule.cli import main

main(prog_name="ferrule")
