from otelprof.cli import main

main(prog_name="otelprof")
