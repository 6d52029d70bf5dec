"""A classifier's clean, robust and certified accuracy, judged in float32."""
