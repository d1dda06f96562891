from layerprobe.cli import program

program()
