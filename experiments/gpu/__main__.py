from experiments.gpu.command import main

main()
