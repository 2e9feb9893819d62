"""The kernel curvature: one Newton step without each example, from the Gram matrix.

Each example's loss is a function of one number f, which is linearized in the weights. K is the
Gram matrix of the gradients of f, r = −∂l/∂f and w = ∂²l/∂f².
"""
