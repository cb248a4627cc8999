"""Will a wheel run on a machine?"""
