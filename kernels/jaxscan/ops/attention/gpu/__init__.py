"""The GPU kernels of `head_attention`.

For a row y of one token and head, and x_hat its standardized values:

    spatial = sigmoid(spatial_weight . gelu(local_weight @ x_hat + local_bias) + shared_logit)
    result = sum over heads of y * channel * spatial

`channel` and `shared_logit` depend on the mean of x_hat over the sequence, so each pass first
reduces over the tokens, and XLA computes the small layers in between. `narrow` computes the spatial
attention inside its kernels, and `wide` leaves that matmul to XLA.
"""
