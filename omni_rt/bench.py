"""`python -m omni_rt.bench`"""

if __name__ == "__main__":
    from omni_bench.cli import main

    main()
