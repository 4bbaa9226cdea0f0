from experiments.gpu import main

main()
