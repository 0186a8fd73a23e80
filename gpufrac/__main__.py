from gpufrac.cli import main

main(prog_name="gpufrac")
