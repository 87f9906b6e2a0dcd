import sys

for number in range(int(sys.argv[1])):
    print(f"line {number} of a rank that has much to say")
