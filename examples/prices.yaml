# What one card costs for one hour, for `devledger usage --prices`.
currency: USD
prices:
  - {select: "model=*A100*", perHour: 3.67}
