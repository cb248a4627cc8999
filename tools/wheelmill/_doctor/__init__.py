"""Will it run here, and if not, why not?"""
