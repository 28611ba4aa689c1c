"""The protocols' edges. They translate, and neither retry nor count."""
