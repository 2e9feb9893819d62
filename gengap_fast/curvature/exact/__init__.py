"""The Hessian and the Gauss-Newton matrix, as a dense matrix or through products."""
